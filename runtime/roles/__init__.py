"""Agents in their roles: the Executor of a goal, the Auditor of criteria, and the Manager of a task."""
