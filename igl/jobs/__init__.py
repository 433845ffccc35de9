"""Submissions, and the status of their jobs. Submitting is in `igl.sweep.runners`."""
