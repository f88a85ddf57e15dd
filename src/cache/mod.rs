//! The memory tier, and what decides whether an entry may be used.

mod entry;
mod flight;
mod hot;
mod life;
mod memory;
mod shortcut;
mod stored;
mod tag;
mod tokens;
mod trust;

use std::sync::Arc;

pub use entry::{Entry, Fence, Variant};
pub use flight::{Flights, Pilot, Seat};
pub use hot::HotTable;
pub use life::{Life, Stage};
pub use memory::Memory;
pub use stored::Stored;
pub use tag::{ShapeId, Tag};
pub use tokens::{Token, Tokens};
pub use trust::{Basis, Coverage, Demand, Progress};

/// All that tells one cached response from another, unhashed, so that no two requests collide.
pub type Key = Arc<[u8]>;
