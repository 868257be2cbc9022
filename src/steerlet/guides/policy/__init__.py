"""A policy: an adapter that learns a file of rules, from requests and replies that a writer makes up."""
