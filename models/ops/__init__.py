"""Operations with their gradients and collectives: the linear op, the element-wise ones, and the loss."""
