"""What is known of operators: the schemas of our own, and the traits of torch's. It needs no tensor of ours."""
