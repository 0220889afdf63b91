"""Batches: jobs from files and directories, their outputs, and the report from which a run resumes."""
