"""Pairs the functions of an expression with TVM's kinds of node."""

from tvm import tirx
from tvm.ir.prim import expr

BINARY = {
    **{"+": tirx.Add, "-": tirx.Sub, "*": tirx.Mul, "/": tirx.Div, "truncmod": tirx.Mod},
    **{"//": tirx.FloorDiv, "%": tirx.FloorMod, "min": tirx.Min, "max": tirx.Max},
    **{"<": tirx.LT, "<=": tirx.LE, ">": tirx.GT, ">=": tirx.GE, "==": tirx.EQ, "!=": tirx.NE},
    **{"logical_and": tirx.And, "logical_or": tirx.Or},
    **{"bitwise_and": expr.BitwiseAnd, "bitwise_or": expr.BitwiseOr},
    **{"bitwise_xor": expr.BitwiseXor, "shift_left": expr.LShift, "shift_right": expr.RShift},
}
UNARY = {"logical_not": tirx.Not, "bitwise_not": expr.BitwiseNot}
