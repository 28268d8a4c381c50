/*
 * Preloaded into the tests' servers, so that no test depends on the host's free space. Every disk has two terabytes.
 * Half is free, unless the file free_megabytes in the data directory says otherwise.
 */
#include <stdio.h>
#include <sys/statvfs.h>

int statvfs(const char *path, struct statvfs *disk)
{
    unsigned long megabytes = 1 << 20;
    FILE *file = fopen("free_megabytes", "r");

    (void) path;
    if (file) {
        if (fscanf(file, "%lu", &megabytes) != 1)
            megabytes = 0;
        fclose(file);
    }
    *disk = (struct statvfs) {.f_frsize = 1 << 20, .f_blocks = 2 << 20, .f_bfree = megabytes, .f_bavail = megabytes};
    return 0;
}
