"""Runs the graphs that Dynamo captures. Importing Dynamo takes a second, so this is imported late."""
