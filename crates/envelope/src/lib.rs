//! Wraps each of stis's files in an envelope: a mark, a version and a checksum, then the contents in postcard.

use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Clone, Copy)]
pub struct Format {
    pub mark: &'static [u8; 8],
    pub version: u32,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged")]
    Damaged,
    #[error("it has format version {0}, which this release of stis does not know")]
    UnknownVersion(u32),
}

impl Format {
    pub fn encode(self, contents: &impl Serialize) -> Vec<u8> {
        let body = postcard::to_stdvec(contents).expect("stored types hold only sequences of known length");
        [self.mark, &self.version.to_le_bytes()[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat()
    }

    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Unreadable> {
        let (version, rest) = bytes.strip_prefix(self.mark).and_then(split_number).ok_or(Unreadable::Damaged)?;
        if version != self.version {
            return Err(Unreadable::UnknownVersion(version));
        }
        let intact = split_number(rest).filter(|(checksum, body)| *checksum == crc32fast::hash(body));
        intact.and_then(|(_, body)| postcard::from_bytes(body).ok()).ok_or(Unreadable::Damaged)
    }
}

fn split_number(bytes: &[u8]) -> Option<(u32, &[u8])> {
    bytes.split_first_chunk().map(|(number, rest)| (u32::from_le_bytes(*number), rest))
}
