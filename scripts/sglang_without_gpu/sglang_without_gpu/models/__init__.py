"""SGLang's own classes for the tested models. Naming this package spares it the import of hundreds of others."""
