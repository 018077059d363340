import enum

class Stage(enum.Enum):
    NOT_STARTED = 0
    STARTED = 1
    TRAINING = 2

def stage_of(key: str, /) -> Stage: ...
def leave_jobs() -> None: ...
