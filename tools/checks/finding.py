from typing import NamedTuple


class Finding(NamedTuple):
    subject: str
    text: str
    has_failed: bool = False

    def __str__(self) -> str:
        return f"{'FAIL' if self.has_failed else 'ok':6}{self.subject:15}{self.text}"


def failure(subject: str, fault: object, remedy: str = "") -> Finding:
    """Our own errors need no `remedy`, because they end in one."""
    text = str(fault).rstrip(".")
    text += f"{'' if text.endswith('.)') else '.'} {remedy}"
    return Finding(subject, " ".join(text.split()), has_failed=True)
