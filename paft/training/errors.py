"""How a job ends other than well."""


class JobError(RuntimeError):
    """The job cannot go on, or the training loop uses it wrongly."""
