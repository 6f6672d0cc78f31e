"""A run's report as a file for other readers: a page to share, JUnit XML for CI, and Markdown for a pull request."""
