"""The conformance kit: every claim of a backend's declaration, held against the float64 reference."""

from .._checking.samples import Sample
from ._calls import check_call, sample_call
from ._report import BackendReport, Failure, Report
from ._verify import assert_conforms, verify

__all__ = ["BackendReport", "Failure", "Report", "Sample", "assert_conforms", "check_call", "sample_call", "verify"]
