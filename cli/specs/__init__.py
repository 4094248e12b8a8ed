"""Commands that write a spec or look into one."""
