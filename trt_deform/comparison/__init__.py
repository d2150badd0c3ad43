"""The one comparison of outputs with a reference, which export, rewrite and verify share."""
