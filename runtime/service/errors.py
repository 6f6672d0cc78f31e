"""Refusals that have an HTTP status of their own. Any other `MeaError` is bad input."""

from ..errors import MeaError


class RefusedError(MeaError):
    status = 422


class ForbiddenError(RefusedError):
    status = 403


class NotFoundError(RefusedError):
    status = 404


class ConflictError(RefusedError):
    status = 409


class FullError(RefusedError):
    status = 429
