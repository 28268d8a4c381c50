//! Stores byte strings of any length as chains of equal chunks. The caller holds the store's lock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A chunk's first word links to the next chunk, and the rest is payload.
pub const CHUNK_WORDS: usize = 32;
const PAYLOAD_BYTES: usize = (CHUNK_WORDS - 1) * 8;

/// A handle has the first chunk in its high half and the length in its low half. Zero stands for no string.
pub type Handle = u64;

#[derive(Clone, Copy)]
pub struct Arena<'a> {
    pub chunks: &'a [[AtomicU64; CHUNK_WORDS]],
    pub in_use: &'a AtomicU64,
    /// Chunks from this one on were never used, so their memory is not yet resident.
    pub untouched: &'a AtomicU64,
    /// The head of the free list is valid only while fewer chunks are in use than were touched.
    pub first_free: &'a AtomicU64,
}

impl Arena<'_> {
    pub fn capacity(&self) -> usize {
        self.chunks.len() * PAYLOAD_BYTES
    }

    pub fn free_bytes(&self) -> usize {
        self.capacity() - self.in_use.load(Relaxed) as usize * PAYLOAD_BYTES
    }

    pub fn write(&self, bytes: &[u8]) -> Option<Handle> {
        if bytes.len() > self.free_bytes() {
            return None;
        }
        let mut next = 0;
        for piece in bytes.chunks(PAYLOAD_BYTES).rev() {
            let taken = self.take_chunk();
            let [link, payload @ ..] = &self.chunks[taken as usize];
            link.store(next, Relaxed);
            for (word, source) in payload.iter().zip(piece.chunks(8)) {
                let mut padded = [0; 8];
                padded[..source.len()].copy_from_slice(source);
                word.store(u64::from_ne_bytes(padded), Relaxed);
            }
            next = taken;
        }
        Some(next << 32 | bytes.len() as u64)
    }

    /// Appends the string to `bytes`, which does not reallocate if it has the capacity that `room_to_read` gives.
    pub fn read(&self, handle: Handle, bytes: &mut Vec<u8>) {
        let end = bytes.len() + length(handle);
        for chunk in self.chain(handle) {
            for word in &self.chunks[chunk][1..] {
                bytes.extend(word.load(Relaxed).to_ne_bytes());
            }
        }
        bytes.truncate(end);
    }

    pub fn room_to_read(handles: &[Handle]) -> usize {
        handles.iter().map(|&handle| length(handle)).sum::<usize>() + PAYLOAD_BYTES
    }

    pub fn free(&self, handle: Handle) {
        if let Some(last) = self.chain(handle).last() {
            self.chunks[last][0].store(self.first_free.swap(handle >> 32, Relaxed), Relaxed);
            self.in_use.fetch_sub(length(handle).div_ceil(PAYLOAD_BYTES) as u64, Relaxed);
        }
    }

    fn chain(&self, handle: Handle) -> impl Iterator<Item = usize> {
        let follow = |&chunk: &usize| Some(self.chunks[chunk][0].load(Relaxed) as usize);
        std::iter::successors(Some((handle >> 32) as usize), follow).take(length(handle).div_ceil(PAYLOAD_BYTES))
    }

    fn take_chunk(&self) -> u64 {
        if self.in_use.fetch_add(1, Relaxed) == self.untouched.load(Relaxed) {
            return self.untouched.fetch_add(1, Relaxed);
        }
        let taken = self.first_free.load(Relaxed);
        self.first_free.store(self.chunks[taken as usize][0].load(Relaxed), Relaxed);
        taken
    }
}

fn length(handle: Handle) -> usize {
    handle as u32 as usize
}
