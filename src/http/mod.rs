//! HTTP's rules for a shared cache and a proxy, as functions of their arguments.
//!
//! Nothing here knows about routes, the cache or the configuration, and nothing reads the wall clock.

pub mod body;
pub mod buffer;
pub mod conditional;
pub mod cors;
pub mod directives;
pub mod encoding;
pub mod etag;
mod fields;
pub mod forward;
#[cfg(test)]
mod fuzz;
pub mod invalidation;
pub mod policy;
pub mod problem;
pub mod range;
pub mod reply;
pub mod stored;
pub mod vary;

pub use body::{Body, BoxError};
#[cfg(test)]
pub(crate) use fields::header_map;
