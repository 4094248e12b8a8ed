"""The sections of the job spec, which `configs.spec` puts together."""
