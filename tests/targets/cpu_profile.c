/* gperftools' profiler has no entry point that returns 0 for success, so this gives it one. */
int ProfilerStart(const char *path);
void ProfilerStop(void);

int attachd_on_attach(const char *path)
{
    return !ProfilerStart(path);
}

int attachd_on_detach(void)
{
    ProfilerStop();
    return 0;
}
