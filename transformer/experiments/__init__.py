"""Work about runs, as opposed to within one."""
