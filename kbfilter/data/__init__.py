"""The boundary: users' arrays, frames and xarray objects come in, and labelled results go out."""
