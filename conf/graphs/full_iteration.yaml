# One graph holds the forward and backward passes of all micro-batches.
impl: full_iteration
