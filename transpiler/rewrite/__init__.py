"""Changes programs: the editor says where, an emitter with which ops, and the verifier checks."""
