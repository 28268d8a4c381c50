//! Reaches other servers through postgres_fdw: a primary's standbys, and the shards of a coordinator's tables.

pub mod nodes;
pub mod standbys;
