//! A first-come line that anyone can leave in constant time.

use slab::Slab;

/// A list threaded through a slab, which several lines may share. It never allocates.
#[derive(Default)]
pub(super) struct Line {
    first: Option<usize>,
    last: Option<usize>,
    len: usize,
}

pub(super) struct Linked<T> {
    pub value: T,
    ahead: Option<usize>,
    behind: Option<usize>,
}

impl<T> Linked<T> {
    pub fn new(value: T) -> Self {
        Self { value, ahead: None, behind: None }
    }
}

impl Line {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn first(&self) -> Option<usize> {
        self.first
    }

    pub fn push<T>(&mut self, slab: &mut Slab<Linked<T>>, key: usize) {
        let ahead = self.last.replace(key);
        (slab[key].ahead, slab[key].behind) = (ahead, None);
        *ahead.map_or(&mut self.first, |ahead| &mut slab[ahead].behind) = Some(key);
        self.len += 1;
    }

    pub fn remove<T>(&mut self, slab: &mut Slab<Linked<T>>, key: usize) {
        let Linked { ahead, behind, .. } = slab[key];
        *ahead.map_or(&mut self.first, |ahead| &mut slab[ahead].behind) = behind;
        *behind.map_or(&mut self.last, |behind| &mut slab[behind].ahead) = ahead;
        self.len -= 1;
    }
}
