"""Refusals that have an HTTP status of their own. Any other `MeaError` is bad input."""

from ..errors import MeaError


class ForbiddenError(MeaError):
    status = 403


class NotFoundError(MeaError):
    status = 404


class ConflictError(MeaError):
    status = 409


class FullError(MeaError):
    status = 429
