"""One solver for every loss, kernel and place where the rows live. See docs/method.md."""
