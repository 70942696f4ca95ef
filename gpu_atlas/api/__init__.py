"""One public function for each command: it runs the stages, and writes the results and the report."""
