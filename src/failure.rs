//! Why a command ends early, which decides its exit code.

use std::process::ExitCode;

use candle_core::Error;

pub enum Failure {
    /// Found before any work started.
    BadInput(Error),
    WhileRunning(Error),
    /// By a signal, in good order.
    Stopped,
}

impl Failure {
    pub fn report(self) -> ExitCode {
        let (code, error) = match self {
            Self::BadInput(error) => (2, error),
            Self::WhileRunning(error) => (1, error),
            Self::Stopped => return ExitCode::from(crate::signals::stopped_code()),
        };
        crate::console::report_error(&message(&error));
        ExitCode::from(code)
    }
}

/// The error without the backtraces that candle attaches when `RUST_BACKTRACE` is set.
pub fn message(error: &Error) -> String {
    match error {
        Error::WithBacktrace { inner, .. } => message(inner),
        Error::Context { inner, context } => format!("{context}: {}", message(inner)),
        Error::WithPath { inner, path } => format!("{}: {}", path.display(), message(inner)),
        Error::WrappedContext { wrapped, context } => {
            format!("{context}: {}", wrapped.downcast_ref().map_or_else(|| wrapped.to_string(), message))
        }
        other => other.to_string(),
    }
}
