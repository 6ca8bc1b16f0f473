"""How a job ends other than well."""


class JobError(RuntimeError):
    """The job cannot go on, or the training loop uses it wrongly."""


class RefusedError(Exception):
    """This process does not compute what the job does, so its work must not count."""


class UnrepeatableError(Exception):
    """No process can go on from here and keep the job's promise."""


class RolledBackError(RefusedError):
    """After a rollback, so all ranks raise it together, and no peer may be able to go on."""


class WrongUpdateError(UnrepeatableError):
    """After a rollback. In a job with no ``checkpoint_dir``, all ranks raise it together."""
