"""Host-side talk between ranks, on sockets of our own: agreement, liveness, and transfers on demand."""
