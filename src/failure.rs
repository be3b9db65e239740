//! Why a command ends early, which decides its exit code.

use std::process::ExitCode;

use candle_core::Error;

use crate::console::{NO_READER, report_error};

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
            // Its reader, such as `head`, has all that it wants. A shell gives this code for SIGPIPE.
            Self::WhileRunning(error) if message(&error).ends_with(NO_READER) => return ExitCode::from(141),
            Self::WhileRunning(error) => (1, error),
            Self::Stopped => return ExitCode::from(crate::signals::stopped_code()),
        };
        report_error(&without_credentials(&message(&error)));
        ExitCode::from(code)
    }
}

/// An address that was given for a path comes back in the error, perhaps with a password or a signature.
fn without_credentials(message: &str) -> String {
    let mut pieces = message.split("://");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |before, piece| {
        let end = piece.find(|letter: char| letter.is_whitespace() || "`'\"".contains(letter)).unwrap_or(piece.len());
        let (address, after) = piece.split_at(end);
        let (address, query) = address.split_once('?').map_or((address, ""), |(address, _)| (address, "?…"));
        let (user, address) = address.rsplit_once('@').map_or(("", address), |(_, address)| ("…@", address));
        format!("{before}://{user}{address}{query}{after}")
    })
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
