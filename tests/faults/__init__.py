"""Crashes, full disks, damage and limits: nothing is lost, and nothing is half-written."""
