"""Making an unedited model exportable, for the length of an export."""
