"""The kinds of question for papers and for `practice`, a module for each lab."""
