"""The options of an `InferenceSession`."""


class SessionOptions:
    def __init__(self) -> None:
        self.intra_op_num_threads = 0
        """The threads that one run uses, the caller's included; 0 for one per CPU."""
