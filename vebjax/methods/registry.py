"""The methods by name, and the order in which `auto` tries them."""

from vebjax.methods.base import Method
from vebjax.methods.debiased import Debiased
from vebjax.methods.gibbs.method import Gibbs
from vebjax.methods.langevin import Langevin
from vebjax.methods.mean_field import MeanField
from vebjax.methods.moments import MethodOfMoments
from vebjax.methods.tap import Tap
from vebjax.methods.veb import Veb

MethodLike = str | Method

METHODS: tuple[Method, ...] = (Veb(), Debiased(), MeanField(), Tap(), Gibbs(), MethodOfMoments(), Langevin())
AUTO: tuple[Method, ...] = (Veb(as_published=False), Tap(), Gibbs())  # the cheapest first


def methods_for(method: MethodLike) -> tuple[Method, ...]:
    """The methods to try in turn, for a user's `method=`."""
    if isinstance(method, Method):
        return (method,)
    if method == "auto":
        return AUTO
    if named := tuple(each for each in METHODS if each.name == method):
        return named
    raise ValueError(f"unknown method {method!r}: choose auto or one of {', '.join(each.name for each in METHODS)}")
