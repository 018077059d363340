"""Jobs that go on when ranks die, leave and come."""
