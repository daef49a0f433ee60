"""Reads the files of one job as streams of arrays, on one clock."""
