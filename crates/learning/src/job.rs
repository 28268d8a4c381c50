//! What the server and the trainer's process say to each other, over a pipe each way.

use std::io::{self, Read, Write};

use advisor::Index;
use advisor::search::{Existing, Lessons};
use advisor::workload::Statement;
use neural::device::Wish;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use traffic::file::Format;

use crate::Model;

/// Guards against a trainer from another release.
pub const FORMAT: Format = Format { mark: b"STISPIPE", version: 1 };

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub statements: Vec<Statement>,
    pub existing: Vec<Existing>,
    pub incumbents: Vec<Index>,
    pub budget_bytes: u64,
    pub lessons: Lessons,
    pub device: Wish,
    pub seed: u64,
    /// To go on from.
    pub start: Checkpoint,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    pub model: Model,
    /// Out of `training::ROUNDS`.
    pub rounds_done: usize,
    /// The device and, where that is not a GPU, why.
    pub place: String,
}

pub fn send(pipe: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let bytes = FORMAT.encode(message);
    pipe.write_all(&[&(bytes.len() as u64).to_le_bytes()[..], &bytes].concat())?;
    pipe.flush()
}

pub fn receive<T: DeserializeOwned>(pipe: &mut impl Read) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 8], Vec::new());
    pipe.read_exact(&mut length)?;
    pipe.take(u64::from_le_bytes(length)).read_to_end(&mut bytes)?;
    FORMAT.decode(&bytes).map_err(io::Error::other)
}
