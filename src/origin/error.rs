//! Why the origin gave no response.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use http::StatusCode;

use crate::http::{BoxError, buffer};

/// The text of a variant is fit for a client. Its source is for the log only.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the origin has as many requests as it is allowed")]
    Saturated,
    #[error("the origin is failing, and is being given time to recover")]
    CircuitOpen,
    #[error("the origin cannot be reached")]
    Connect(#[source] io::Error),
    #[error("the origin did not answer in time")]
    Timeout,
    #[error("the origin did not give a valid response")]
    Exchange(#[source] BoxError),
    /// For those who waited for a response that is another client's alone.
    #[error("the origin answered with an error")]
    Status(StatusCode),
    #[error("the request's body stopped arriving")]
    UploadStalled,
    #[error("the request's body was cut short or malformed")]
    UploadBroken,
}

impl Error {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Saturated | Self::CircuitOpen => StatusCode::SERVICE_UNAVAILABLE,
            Self::Connect(_) | Self::Exchange(_) => StatusCode::BAD_GATEWAY,
            Self::Timeout => StatusCode::GATEWAY_TIMEOUT,
            Self::Status(status) => *status,
            Self::UploadStalled => StatusCode::REQUEST_TIMEOUT,
            Self::UploadBroken => StatusCode::BAD_REQUEST,
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        matches!(self, Self::Saturated | Self::CircuitOpen).then_some(Duration::from_secs(1))
    }

    pub fn is_origins_fault(&self) -> bool {
        matches!(self, Self::Connect(_) | Self::Timeout | Self::Exchange(_) | Self::Status(_))
    }
}

impl From<hyper::Error> for Error {
    fn from(cause: hyper::Error) -> Self {
        Self::Exchange(cause.into())
    }
}

impl From<buffer::Error> for Error {
    fn from(error: buffer::Error) -> Self {
        match error {
            buffer::Error::TimedOut => Self::Timeout,
            cut_short @ buffer::Error::CutShort(_) => Self::Exchange(cut_short.into()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("the origin's URL is not http://host:port, https://host:port or unix:/path")]
    Url,
    #[error("cannot read certificates from {}", .0.display())]
    CaFile(PathBuf, #[source] BoxError),
    #[error(
        "there are no certificates to verify the origin with: install the system's, or set origin.ca_file"
    )]
    NoRoots,
    #[error("cannot set up TLS to the origin")]
    Tls(#[from] rustls::Error),
}
