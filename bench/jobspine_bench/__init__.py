"""Black-box benchmarks of Jobspine, over loopback."""
