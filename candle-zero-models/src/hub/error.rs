//! What can go wrong between us and the Hub.

use std::error::Error;
use std::time::Duration;

use hf_hub::HFError;

/// Why a file could not be had from the Hub. [`candle_zero::error::cause`] finds it in an error.
///
/// It holds no address and none of the server's words: an endpoint, a proxy or a signed link may carry a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HubError {
    /// The repository's terms have not been accepted.
    #[error("it is gated: accept the terms on its page, and set HF_TOKEN to a token of that account")]
    Gated,
    /// To a stranger the Hub answers the same for a private repository as for none.
    #[error("the Hub has no such repository or denies access: check the name, and HF_TOKEN if it is private")]
    Denied,
    /// The repository lacks the file or the revision, or does not exist.
    #[error("the Hub has no such file under that id: check the name")]
    NotFound,
    /// The file is not in the cache, and the Hub may not be asked.
    #[error("it is not in the Hub cache, and HF_HUB_OFFLINE is set")]
    Offline,
    /// There have been too many requests.
    #[error("the Hub limits the rate of requests: try again later, or set HF_TOKEN, which raises the limit")]
    RateLimited {
        /// How long the Hub said that the limit lasts.
        retry_after: Option<Duration>,
    },
    /// Any other HTTP status of failure.
    #[error("the Hub answers with the status {0}")]
    Status(u16),
    /// No connection could be made, for this reason.
    #[error("the Hub cannot be reached: {0}")]
    Unreachable(String),
    /// Nothing came for as long as this variable allows.
    #[error("the Hub has stopped answering ({0} sets how many seconds it may take)")]
    Stalled(&'static str),
    /// The connection broke, or the answer was not the Hub's.
    #[error("the Hub's answer was cut short or makes no sense")]
    BadAnswer,
    /// The Hub would not take an upload.
    #[error("the Hub refuses it: set HF_TOKEN to a token that may write there")]
    ReadOnly,
    /// An upload has stopped, or the Hub's storage has refused it.
    #[error("the transfer broke off")]
    Interrupted,
    /// What came is not what the Hub announced.
    #[error("what the Hub sent does not have the file's size and hash")]
    WrongContents,
    /// The cache cannot be used, for this reason.
    #[error("the Hub cache cannot be used (HF_HOME sets its place): {0}")]
    Cache(String),
    /// A variable of the environment is not what it must be.
    #[error("{variable} must be {expected}")]
    BadVariable {
        /// Its name.
        variable: &'static str,
        /// What it must be.
        expected: &'static str,
    },
}

impl HubError {
    pub(super) const BAD_ENDPOINT: Self =
        Self::BadVariable { variable: "HF_ENDPOINT", expected: "an address that starts with https:// or http://" };

    /// Whether the same request may well succeed a little later.
    pub(super) fn may_pass(&self) -> bool {
        match self {
            Self::Status(status) => *status == 408 || *status >= 500,
            Self::RateLimited { .. } | Self::Unreachable(_) | Self::Stalled(_) => true,
            Self::BadAnswer | Self::WrongContents => true,
            _ => false,
        }
    }

    /// Not `From`, which would make hf-hub's types part of this crate's interface.
    pub(super) fn of_client(error: HFError) -> Self {
        match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context } => {
                if context.error_code.as_deref() == Some("GatedRepo") { Self::Gated } else { Self::Denied }
            }
            HFError::EntryNotFound { .. } | HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => {
                Self::NotFound
            }
            HFError::RateLimited { retry_after, .. } => Self::RateLimited { retry_after },
            HFError::Http { context } | HFError::Conflict { context } => Self::Status(context.status.as_u16()),
            HFError::Request { source, .. } if source.is_connect() => {
                // The outer errors have the address, and the innermost says what the system or TLS objected to.
                let innermost = std::iter::successors(source.source(), |&error| error.source()).last();
                Self::Unreachable(innermost.map_or("no connection".to_owned(), ToString::to_string))
            }
            HFError::Request { source, .. } if source.is_builder() => Self::BAD_ENDPOINT,
            HFError::Url(_) | HFError::InvalidParameter(_) => Self::BAD_ENDPOINT,
            HFError::Xet { operation: hf_hub::XetOperation::Upload, .. } => Self::Interrupted,
            HFError::Io(error) => Self::of_cache(error),
            _ => Self::BadAnswer,
        }
    }

    pub(super) fn of_cache(error: std::io::Error) -> Self {
        Self::Cache(error.to_string())
    }
}
