"""How a job ends other than well."""


class JobError(RuntimeError):
    """The job cannot go on, or the training loop uses it wrongly."""


class Ended(BaseException):
    """The coordinator has ended this process's part. A loop's ``except Exception`` lets it by."""

    def __init__(self, text: str, exit_code: int = 1) -> None:
        super().__init__(text)
        self.exit_code = exit_code
