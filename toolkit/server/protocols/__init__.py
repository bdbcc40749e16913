"""What each route takes and gives. Each only translates, to a `Conversation` and from a reply's parts."""
