"""A subpackage for each command, and the run, results and plotting code that they share."""
