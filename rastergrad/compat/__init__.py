"""Other libraries' signatures and layouts over the ops of this one."""
