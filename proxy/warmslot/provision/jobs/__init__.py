"""The heavy work. The proxy never imports these modules: `child.run_job` runs each as a process."""
