"""Getting a model or an environment to where it is used: servers, packaging and the Hub."""
