"""The likelihood of θ on given fields, and the solvers and hyperprior that every method shares."""
