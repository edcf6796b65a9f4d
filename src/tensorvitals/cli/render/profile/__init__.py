"""The sections that `tensorvitals profile` prints."""
