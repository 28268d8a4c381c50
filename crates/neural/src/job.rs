//! Defines the messages between the server and the trainer's process, which have a pipe in each direction.

use std::fmt;
use std::io::{self, Read, Write};

use envelope::Format;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::device::DevicePreference;

/// The version guards against a trainer from another release.
pub const FORMAT: Format = Format { mark: b"STISPIPE", version: 1 };

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    Indexes,
    /// Holds the table's OID, and the id of one of its models.
    Table(u32, i32),
    /// Holds the OID of the channel's table.
    Channel(u32),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// The type of the encoded training data depends on the subject.
    #[serde(with = "serde_bytes")]
    pub input: Vec<u8>,
    pub device: DevicePreference,
    pub seed: u64,
    /// Training resumes from this checkpoint.
    pub start: Checkpoint,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    pub subject: Subject,
    pub round: Round,
    /// After the last round, the state is the model in its stored format.
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    /// Names the device and, where a GPU was wanted and is not used, says why.
    pub place: String,
}

/// Identifies the last round that was finished.
#[derive(Clone, Serialize, Deserialize)]
pub struct Round {
    stage: String,
    pub number: usize,
    out_of: usize,
}

/// Receives the state after each round.
pub type RoundCallback<'a> = &'a mut dyn FnMut(Round, Vec<u8>);

impl Job {
    pub fn new(subject: Subject, input: &impl Serialize, state: Vec<u8>, device: DevicePreference, seed: u64) -> Self {
        let start = Checkpoint { subject, round: Round::new("starting", 0, 1), state, place: String::new() };
        Self { input: FORMAT.encode(input), device, seed, start }
    }
}

impl Round {
    pub fn new(stage: &str, number: usize, out_of: usize) -> Self {
        Self { stage: stage.into(), number, out_of }
    }

    pub fn is_last(&self) -> bool {
        self.number == self.out_of
    }
}

impl fmt::Display for Round {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.number {
            0 => write!(out, "{}", self.stage),
            number => write!(out, "{}: round {number} of {}", self.stage, self.out_of),
        }
    }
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
